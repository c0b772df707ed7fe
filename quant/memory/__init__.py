"""Memory budgets, estimates of what each step needs, and recovery from OOM."""
