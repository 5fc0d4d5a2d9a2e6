"""The fill pass: workers write their splits to staging, and the driver adds up their receipts."""
