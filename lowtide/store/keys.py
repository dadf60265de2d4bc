"""The name of every Redis key of ours. They are a stored format: a change needs a migration.

A name that ends in a colon is a prefix. Scripts know these as KEY.NAME, and RQ's in lib/rq/rq.lua.
Those that die with a job are listed in jobs/lua/lib/records/job_keys.lua.
"""

FORMAT = "lowtide:format"  # string: the number of the storage format
MIGRATION = "lowtide:migration"  # string: the token of an unfinished `lowtide migrate`
WAKE = "lowtide:wake"  # published when a waiting job may have become able to start
IDLE = "lowtide:idle"  # hash: a worker with room -> its kind and alarm; it hears WAKE + ":" + name
REPLICATED = "lowtide:replicated"  # published to give replicas something to confirm
SETBACK = "lowtide:setback"  # hash: when data was last found lost, and forgotten runs booked
DOUBTS = "lowtide:doubts"  # hash: how far the review of jobs that may have run before that has got

# The policy, and the state of its rules.
POLICY = "lowtide:policy"  # hash: the applied document, and an entry for each scope
APPLIED_FILE = "lowtide:policy:file"  # string: a hash of the settings file that was last applied
PEAK_TABLE = "lowtide:policy:peak:"  # + provider; string: a bit for each minute
TENANTS = "lowtide:tenants"  # hash: a tenant that was set at run time -> its entry
TENANT_NAMES = "lowtide:tenants:names"  # sorted set: those tenants, by name
PROVIDERS = "lowtide:providers"  # set: those of the policy, and those that have jobs
PAUSE = "lowtide:pause"  # string, with ":" + scope or alone: pauses by existing
PAUSES = "lowtide:pauses"  # hash: scope -> who paused it, and when
HOLDS = "lowtide:holds"  # hash: scope -> why it is held, and until when
TROUBLES = "lowtide:troubles"  # hash: each scope's latest hold, and its streak of errors
BREAKERS = "lowtide:breakers"  # hash: provider -> its latest outcomes, or until when it is open
BUCKETS = "lowtide:buckets"  # hash: "rate PROVIDER" and the like -> level and time
ACTIVE = "lowtide:active"  # hash: scope -> jobs under way
RESERVED = "lowtide:reserved"  # hash: scope -> millionths set aside
SPENT = "lowtide:spent:"  # + day or month; hash: scope -> millionths
NEAREST = "lowtide:policy:nearest:"  # + day or month; sorted set: tenants, by the share spent
CHARGES = "lowtide:charges:"  # + day; hash: a measure and the names of a row -> its amount
CREDIT = "lowtide:credit"  # hash: "PROVIDER TENANT" -> what rounding up has charged too much
WINDOW = "lowtide:window:"  # + "requests SCOPE" or "tokens SCOPE"; hash: second -> amount
HEADROOM = "lowtide:window:stated:"  # + "PROVIDER MODEL"; string: what replies say is left
IN_FLIGHT = "lowtide:in_flight"  # hash: scope -> the part of its reserved money that calls hold
AUDIT = "lowtide:audit"  # stream
AUDITED = "lowtide:audited:"  # + token; string: a change of many jobs is in that stream already

# Who may use the API. Only a token's SHA-256 is stored.
TOKENS = "lowtide:tokens"  # hash: a token's id -> what it may do, and its digest
TOKEN_IDS = "lowtide:tokens:ids"  # hash: a token's digest -> its id
FILE_TOKENS = "lowtide:tokens:file"  # string: the ids of those that `apply` published, as JSON
ISSUED_TOKENS = "lowtide:tokens:issued"  # sorted set: the ids of those made at run time, by name
WITHDRAWN = "lowtide:withdrawn"  # set: such tokens and tenants that were taken away, for `restore`

# Jobs that wait.
SEQ = "lowtide:seq"  # string: the latest place in line
LANES = "lowtide:lanes"  # sorted set: every lane's name
LANE = "lowtide:lane:"  # + lane; sorted set: job ids, by place in line
LINE = "lowtide:line:"  # + prefix and scope; sorted set: groups, by turn; + group: members, by age
LINES = "lowtide:lines:"  # + prefix; sorted set: the scopes of its lines, by when each opens
SCOPE_LINES = "lowtide:scope_lines:"  # + scope; set: the prefixes of its lines
PLACED = "lowtide:placed"  # hash: a lane that is not ready -> why, and the scope of its line
PLACED_JOBS = "lowtide:placed:jobs"  # hash: the same for a job that is set aside, as "ID LANE"
ASIDES = "lowtide:asides"  # set: the scopes whose lines hold such jobs
SAVING = "lowtide:saving"  # hash: tenant -> the lane that is first to get its reserved money
REVIEW = "lowtide:review"  # hash: the day and policy that lanes were last judged by, and a cursor
IN_USE = "lowtide:providers:in_use"  # set: the providers that may have work
HANDLER_PLACES = "lowtide:policy:places"  # set: "HANDLER PROVIDER[ ACCOUNT]", now or ever before
TURNS = "lowtide:turns"  # hash: provider and tenant -> when it was last served
TIED = "lowtide:tied"  # sorted set: jobs that go on in a session, by when to look for their host
DELAYED = "lowtide:delayed"  # sorted set: jobs, by when they are due
DEADLINES = "lowtide:deadlines"  # sorted set: job ids, by their latest start
PEAK_FROM = "lowtide:peak_from"  # sorted set: job ids, by when they may start in a peak
AT_RISK = "lowtide:at_risk"  # sorted set: unended jobs with a `by`, by when that is at risk
BACKLOG = "lowtide:backlog:"  # + provider; hash: a backlog name and a reason -> jobs
OLDEST = "lowtide:oldest:"  # + backlog name; sorted set: lanes, by since when they could run
SHUT = "lowtide:shut:"  # + provider; hash: backlog name or prefix -> when a rule last stopped it
TENANT_BACKLOG = "lowtide:tenant_backlog:"  # + tenant; hash: provider -> jobs
POOLED = "lowtide:pooled"  # hash: a pool's member -> its jobs that have not ended
MOVABLE = "lowtide:movable:"  # + pool and member; sorted set: waiting job ids, by place in line
ROUNDS = "lowtide:rounds"  # hash: pool -> jobs that it has placed

# Jobs that wait for others, and families.
DEFERRED = "lowtide:deferred"  # hash: a job that waits for others -> its lane
WAITERS = "lowtide:waiters:"  # + job id; sorted set: the jobs that wait for it, by id
AWAITED = "lowtide:awaited:"  # + job id; sorted set: those that it waits for, the troubled first
INPUTS = "lowtide:inputs:"  # + job id; hash: a job that it waited for -> its result
CHILDREN = "lowtide:children:"  # + job id; list: their ids, as they were spawned
BOARD = "lowtide:board:"  # + the id of a family's first job; hash: name -> JSON
SHARED = "lowtide:shared:"  # + "family:ID" or "batch:NAME"; hash: a cap that several jobs share
KEEPERS = "lowtide:keepers:"  # + job id; set: its children and reply that are not past the limits
CHORES = "lowtide:chores"  # hash: "KIND ID" -> how far that work on a job's relatives has got

# Jobs under way, and the workers.
RESERVATIONS = "lowtide:reservations"  # hash: job id -> what it holds, and its execution
LEASES = "lowtide:leases"  # sorted set: job ids, by when their worker counts as lost
CALLS = "lowtide:calls"  # hash: the id of a call in flight -> whose it is, and what it holds
CALL_LEASES = "lowtide:call_leases"  # sorted set: calls of no job, by when they count as lost
LOST_CALL = "lowtide:lost_call:"  # + call id; string: its charge, which a late word corrects
POLLS = "lowtide:polls:"  # + provider; sorted set: remote jobs, by their next poll
WORKERS = "lowtide:workers"  # hash: name -> what the worker says of itself
CLAIMED = "lowtide:claimed:"  # + worker; string: its last claim, in case the reply was lost
SWEEP = "lowtide:sweep"  # hash: when the last sweep was, and its cursors

# Provider batches.
PROVIDER_BATCHES = "lowtide:provider_batches"  # sorted set: names, by when a worker takes each next
PROVIDER_BATCH = "lowtide:provider_batch:"  # + name; hash: its figures, and how far it has got
BATCHED_CALLS = "lowtide:batched_calls:"  # + name; set: the ids of its calls that have not ended
UNSENT_CALLS = "lowtide:unsent_calls:"  # + name; list: each call's id and body, until it is sent
GATHERING = "lowtide:gathering"  # hash: a group of like calls -> the one that they now join
PROVIDER_QUOTA = "lowtide:provider_quota:"  # + "PROVIDER MODEL"; string: tokens that may be queued

# What is kept of jobs.
JOBS = "lowtide:jobs:"  # + state; sorted set: job ids, by when they entered it
INDEX = "lowtide:index:"  # + state, a space and a facet; sorted set: the part of those that has it
INDEXES = "lowtide:indexes"  # sorted set: the facets in use, by name
NEEDS_PERSON = "lowtide:needs_person"  # sorted set: job ids
BRANCHES = "lowtide:branches"  # hash: a branch that waits for a review -> its handler and jobs
UNREVIEWED = "lowtide:unreviewed:"  # + handler; set: those branches
LOG = "lowtide:log:"  # + job id; string: its output
JOURNAL = "lowtide:journal:"  # + job id; hash: a request and its number -> its answer; and "bytes"
DROP_ORDER = "lowtide:drop_order:"  # + state; sorted set: jobs within the limits, by their end
SPARED = "lowtide:spared"  # sorted set: jobs past the limits that are needed, by the next look
LARGE_LOGS = "lowtide:large_logs"  # sorted set: ended jobs with one, by their end
SIZES = "lowtide:sizes"  # hash: a large ended job -> its bytes; and their total
SCRATCH = "lowtide:scratch"  # exists only within a script
IDEMPOTENCY = "lowtide:key:"  # + digest of a key; hash: its job, arguments and state
TALLY = "lowtide:tally:"  # + a poll's id; hash: what its tally will say, until its last job ends
BATCH = "lowtide:batch:"  # + batch; hash: its settings, columns and cost
BATCHES = "lowtide:batches"  # sorted set: names, by when a job of theirs was last added or ended
ROWS = "lowtide:rows:"  # + batch; list: each row's job id and own columns, in input order
LIKENESSES = "lowtide:likenesses:"  # + batch; hash: what it knows a keyless row by -> its job's id
BORROWED = "lowtide:borrowed:"  # + batch; hash: its rows whose keys had a job already
EVENTS = "lowtide:events"  # stream: starts, ends, and the tallies of batches
CURSORS = "lowtide:events:cursors"  # hash: reader -> the last event that it has passed
STATS = "lowtide:stats:"  # + provider; hash: totals for the metrics
RQ_MAINTENANCE = "lowtide:rq_maintenance"  # set: ended jobs with RQ dependents yet to be released

# Jobs that a person has deleted.
DELETED = "lowtide:deleted"  # sorted set: the ids of jobs and their sessions, by when; for hosts
UNERASED = "lowtide:unerased"  # hash: a job whose text may have copies left -> its batches
REWRITTEN = "lowtide:rewritten:"  # + a stream's key; stream: the copy that is to take its place

# The dispatcher.
SOURCES = "lowtide:sources"  # hash: a source's name -> the place that it is bound to
SOURCE = "lowtide:source:"  # + name + ":" + a part, as dispatcher/keys.py lists them
DESTINATIONS = "lowtide:destinations"  # sorted set: where receipts go, by when last served
DESTINATION = "lowtide:destination:"  # + name + ":" + a part, likewise
SCHEDULES = "lowtide:schedules"  # hash: a schedule's name -> where it has got to
QUOTA = "lowtide:quota:"  # + account; sorted set: recent requests to a service, by time
ROUTER = "lowtide:router:"  # + a part, likewise
