"""The test files that run on a card, most informative first."""

CORE = [
    "test_cuda.py",
    "test_rounds.py",
    "test_arrivals.py",
    "test_failures.py",
    "test_sharded_steps.py",
    "test_stage3.py",
    "test_launch_order.py",
    "test_checkpoints.py",
]

REST = [
    "test_lost_ranks.py",
    "test_random_programs.py",
]

OVER_GLOO = ["test_cuda.py", "test_rounds.py", "test_sharded_steps.py", "test_stage3.py"]
