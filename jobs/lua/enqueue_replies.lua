#!lua
-- As jobs/enqueue, but a job may have replies_to {job, by}, and then the reply may be no_reply.
-- That needs all the code that ends a job, which other jobs should not pay for.
-- replica required
-- include jobs/relatives/replies
-- include jobs/records/storing

return reply(function() return store_all(replies) end)
