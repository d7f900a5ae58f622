"""Rewards, advantages, and collecting rollouts."""
