"""The commands of the dispatcher: its sources, receipts and triage."""
