#!/bin/sh
# Print Redis's ACL file. The passwords come from the environment; only their hashes are printed.
set -eu
: "${REDIS_ADMIN_PASSWORD:?}" "${REDIS_WORKER_PASSWORD:?}"
: "${REDIS_METRICS_PASSWORD:?}" "${REDIS_PAUSE_PASSWORD:?}"

command -v sha256sum >/dev/null || sha256sum() { shasum -a 256; }

user() {
    echo "user $1 on #$(printf %s "$2" | sha256sum | cut -d' ' -f1) resetchannels $3"
}

# Nobody can sign in as `default`. It keeps its rights because Redis 7.0 replays the append-only
# file as this user: without them, a restart would drop all that the scripts wrote.
echo 'user default off ~* &* +@all'

user admin "$REDIS_ADMIN_PASSWORD" '~* &* +@all'

# Workers, dispatchers, producers and the API.
user worker "$REDIS_WORKER_PASSWORD" \
    '~lowtide:* ~rq:* &lowtide:* &rq:* +@all -@admin -@dangerous +info'

# A `lowtide serve` that is only scraped. Redis checks every command inside a script too.
user metrics "$REDIS_METRICS_PASSWORD" \
    '%R~lowtide:* %R~rq:* +@read -@dangerous +eval +evalsha +fcall +ping +select +time'

# Someone on call, with redis-cli.
user pause "$REDIS_PAUSE_PASSWORD" \
    '~lowtide:pause ~lowtide:pause:* +set +del +get +exists +expire +ttl +ping +select'
