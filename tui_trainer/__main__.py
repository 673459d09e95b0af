"""For `python -m tui_trainer` and `torchrun -m tui_trainer`."""

from tui_trainer.cli.main import main

if __name__ == "__main__":
    main()
