"""May a job start now? The policy, its rules, and access to the Redis that holds them."""
