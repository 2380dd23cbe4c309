"""The command line in a checkout. Try `python train.py --help`."""

from lit_pso.cli import main

if __name__ == "__main__":
    main()
