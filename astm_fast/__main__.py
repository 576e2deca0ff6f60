"""`python -m astm_fast`, which is also how torchrun starts a command."""

from astm_fast.cli import main

if __name__ == "__main__":
    main()
