"""What to draft and what to verify: the planner, and what it learns about each drafter."""
