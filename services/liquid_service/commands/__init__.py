"""The subcommands of `liquid-stream`.

Each module defines `add_arguments(parser)` and `run(args)`, and defers slow imports to those functions. Its docstring
is the command's help text.
"""
