"""The training thread's half: schedule, hooks, measuring and transfer. It knows no framework."""
