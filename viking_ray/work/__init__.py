"""What happens behind a write: describing pictures, summarising, embedding, and repeating watched imports."""
