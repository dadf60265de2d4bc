#!lua
-- Store jobs, all or none. A job whose id, key or row is known already is reported, not stored.
--
-- Request  expects, the revision of the policy that the jobs were checked against, and budgets,
--          the tenants' smallest that were assumed (-1 for none); size of the whole input;
--          check_only; is_last; parent {job, execution}; tally, its id;
--          batch, as jobs/batch_filling opens it;
--          jobs: id, lane, fields, fingerprint, due_ms or delay_ms, deadline_in_ms, estimate, row,
--          expected (the estimate at a cheaper tier), repeats, likeness;
--          their payloads follow as raw values
-- Reply    jobs: {id, state, is duplicate}, or for check_only whether each job is known; or stale,
--          conflict, backlog_full, no_batch or no_child
-- replica required
-- include jobs/records/storing

return reply(store_all)
