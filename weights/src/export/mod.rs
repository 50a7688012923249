//! Merges an adapter into its model, and converts adapters between layouts.
