"""What a handler can do through its context, with one module for each verb."""
