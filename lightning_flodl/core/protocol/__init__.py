"""Defines the messages that ranks, agents and the coordinator send each other, and when each may come."""
