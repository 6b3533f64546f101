"""The simulator, fault injection, workloads and checkers. The product never imports this."""
