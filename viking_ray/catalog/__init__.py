"""The operations on an account's tree. Each takes the `Account`, so it runs wherever that is hosted."""
