import importlib.util

# Importing DeepSpeed changes what other libraries do, so these tests have a stack and a process of their own.
collect_ignore_glob = [] if importlib.util.find_spec("deepspeed") else ["test_*.py"]
