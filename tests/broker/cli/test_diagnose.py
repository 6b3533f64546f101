"""`leveret ctl diagnose`."""


def test_a_healthy_vhost_gets_one_line_and_findings_with_one_cause_are_printed_together(operator):
    assert operator.ctl("diagnose") == "Examined 0 queues, and all is well.\n"
    for number in range(22):
        operator.declare(f"\x1b[2J{number}", "classic", x_dead_letter_exchange="typo")
    lines = operator.ctl("diagnose").splitlines()
    assert all(line.startswith("Risk: The dead letters of queue '\\x1b[2J") for line in lines[:20])
    assert lines[20] == "  Why: Its dead-letter exchange 'typo' does not exist."
    assert lines[23].startswith("Not shown: 2 more of the kind dead_letter_target_missing.")
    assert lines[24:] == ["Examined 22 queues, and found 22 risks."]

    answer = operator.json("diagnose", "\x1b[2J21")
    assert (answer["status"], answer["findings"][0]["queue"]) == ("risk", "\x1b[2J21")
    assert "no queue 'typo'" in operator.error("ctl diagnose typo")
