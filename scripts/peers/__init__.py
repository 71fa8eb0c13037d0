"""Other engines behind llama-bench's flags, for `tokscope bench --peer`.

Each runs in the Python that has its engine, so nothing here imports the other scripts. An engine
is imported only when it is used, which keeps `--help` quick.
"""
