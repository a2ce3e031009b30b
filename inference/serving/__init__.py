"""`ctrforge serve`: an HTTP server for raw rows.

`supervisor.py` owns the socket and checks each model. Each `worker.py` process runs `app.py`.
"""
