"""Test data builders and stand-in models shared by the tests."""
