import subprocess
import sys

from broker.cli.ctl import SECTIONS
from broker.node.settings import OPTIONS, flag_of, variable_of
from chaos.clusters.processes import CHECKOUT
from tests.broker.cli.support import leveret


def test_help_lists_every_setting_and_secrets_only_as_variables():
    text = leveret("serve", "--help").output
    for key, option in OPTIONS.items():
        assert (flag_of(key) in text) != option.secret
        assert not option.secret or variable_of(key) in text


def test_no_verb_of_ctl_hides_another():
    names = [name for section in SECTIONS for name in section.verbs]
    assert len(names) == len(set(names))


def test_ctl_loads_nothing_heavy():
    """Importing these would take longer than all else that it does."""
    script = "import sys, broker.cli.rabbitmq.rabbitmqctl; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], cwd=CHECKOUT, text=True)
    assert {"trio", "msgspec", "rich", "yaml", "cryptography"} & set(loaded.split()) == set()


def test_a_fatal_error_is_one_line_of_plain_text():
    result = leveret("serve", "--config", "no\x1b[2J\nfile")
    assert result.exit_code == 1
    assert result.stderr == "Error: cannot read no\\x1b[2J\\nfile: No such file or directory\n"
