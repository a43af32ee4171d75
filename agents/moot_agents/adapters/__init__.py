"""Other frameworks' agents. Each framework is imported only by its own modules."""
