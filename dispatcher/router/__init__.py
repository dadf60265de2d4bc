"""The router: reads chat, GitHub and mail, and opens a job for what is worth one."""
