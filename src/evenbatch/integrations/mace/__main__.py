"""`python -m evenbatch.integrations.mace`."""

from . import main

if __name__ == "__main__":
    main()
