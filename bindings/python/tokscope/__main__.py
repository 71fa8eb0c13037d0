"""`python -m tokscope` is the `tokscope` command."""

from ._command import main

main()
