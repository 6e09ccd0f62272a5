"""`keep_bad_steps`, `stop_on_bad_step` and `replay`. `feature` is the way in, and docs/bad-steps.md the manual."""
