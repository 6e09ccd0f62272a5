"""Which modules and parameters are recorded: their names, roles and placement across ranks."""
