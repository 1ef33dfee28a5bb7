"""The flight recorder: keeps a job's last moments in a file, which other processes can read while it runs and after."""
