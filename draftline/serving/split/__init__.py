"""The split placement: the target and the drafter in processes of their own."""
