"""Running a user's script and watching it, for every command that gives a verdict on one."""
