from tui_trainer.run import text


def test_users_text_cannot_act_on_a_terminal():
    assert text.printable("ü\t\x1b[2J\r\x9b\u202e\udcff\n") == "ü\t\\x1b[2J\\r\\x9b\\u202e\\udcff\n"


def test_figures_are_spelled_for_people():
    numbers = (None, 0, 0.123456, 999.96, 1.5e-7, float("nan"))
    assert list(map(text.number, numbers)) == ["-", "0", "0.1235", "1000", "1.50e-7", "nan"]
    assert list(map(text.duration, (59.6, 3660, 90000))) == ["1m 00s", "1h 01m", "1d 1h"]
    assert list(map(text.size, (999, 999.5, 2.5e12))) == ["999 B", "1 kB", "2.5 TB"]
