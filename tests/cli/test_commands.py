from broker.settings import OPTIONS, flag_of, variable_of
from tests.cli.support import leveret


def test_help_lists_every_setting_and_secrets_only_as_variables():
    text = leveret("serve", "--help").output
    for key, option in OPTIONS.items():
        assert (flag_of(key) in text) != option.secret
        assert not option.secret or variable_of(key) in text


def test_a_fatal_error_is_one_line_of_plain_text():
    result = leveret("serve", "--config", "no\x1b[2J\nfile")
    assert result.exit_code == 1
    assert result.stderr == "Error: cannot read no\\x1b[2J\\nfile: No such file or directory\n"
