//! On whose behalf a run acts: tokens and SVIDs.
