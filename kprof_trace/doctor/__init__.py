"""`kprof doctor`: records a tiny known job on each runtime and device, and checks what comes back."""
