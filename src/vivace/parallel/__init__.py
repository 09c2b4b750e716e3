"""Training on several devices, and in less memory. A run in one process imports only `team`."""
