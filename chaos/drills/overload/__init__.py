"""The overload drill: seeded mixes of demanding clients, against nodes with little memory."""
