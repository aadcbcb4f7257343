"""Callbacks for any LightningModule. They do not depend on `nflkit.tasks`."""
