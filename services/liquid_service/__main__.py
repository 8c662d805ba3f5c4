"""Run the `liquid-stream` command as `python -m liquid_service`."""

from liquid_service.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
