collect_ignore = ["checks.py"]  # test_backends.py runs it, once for each backend
