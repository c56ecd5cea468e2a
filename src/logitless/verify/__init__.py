"""The one comparison rule, and the first-use self-test."""
