"""From files to the seeded order of jets that training reads."""
