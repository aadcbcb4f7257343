from tests.helpers.seeding import seed_rng  # noqa: F401
