"""What the checks of the server's API share: requests, readers of answers, and schemas."""
