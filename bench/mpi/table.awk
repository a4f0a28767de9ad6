# Makes a table of the lines that `race` collects: series, test, contender, microseconds, and a cache
# line's nanoseconds before and after. A host may move its virtual CPUs, so runs are compared only
# with others in which the two were as far apart.

function distance(nanoseconds) {
    return nanoseconds == 0 ? "" : nanoseconds < 120 ? "near" : "far"
}

function median(key, n, i, j, value, sorted) {
    n = runs[key]
    for (i = 1; i <= n; i++) {
        value = times[key, i]
        for (j = i; j > 1 && sorted[j - 1] > value; j--) sorted[j] = sorted[j - 1]
        sorted[j] = value
    }
    spread = (sorted[n] - sorted[1]) / sorted[1]
    return (sorted[int((n + 1) / 2)] + sorted[int(n / 2) + 1]) / 2
}

# A stream is given as a rate or a bandwidth, and the rest as times.
function figure(test, key, time, parts, text) {
    time = median(key)
    split(test, parts, "-")
    text = parts[1] != "stream" ? sprintf("%.3g µs", time) : \
        parts[2] < 1024 ? sprintf("%.3g M/s", 1 / time) : sprintf("%.3g GB/s", parts[2] / time / 1000)
    if (time >= 1000 && parts[1] != "stream") text = sprintf("%.3g ms", time / 1000)
    return sprintf("%s (%d, %d%%)", text, runs[key], 100 * spread)
}

distance($5) == distance($6) {
    key = $1 FS $2 FS distance($5) FS $3
    times[key, ++runs[key]] = $4 + 0
    if ($3 != "cambric" && !seen[$1, $2, $3]++) rows[++count] = $1 FS $2 FS $3
}

END {
    print "Medians, with the number of runs and by how much the slowest exceeded the fastest.\n"
    print "| MPI | Test | CPUs | Cambric | Rival | Its figure | Times better |"
    print "|---|---|---|---|---|---|---|"
    kinds = split("near,far,", distances, ",")
    for (row = 1; row <= count; row++) {
        split(rows[row], field, FS)
        for (i = 1; i <= kinds; i++) {
            own = field[1] FS field[2] FS distances[i] FS "cambric"
            other = field[1] FS field[2] FS distances[i] FS field[3]
            if (!runs[own] || !runs[other]) continue
            printf "| %s | %s | %s | %s | %s | %s | %.2f |\n", field[1], field[2], distances[i],
                figure(field[2], own), field[3], figure(field[2], other), median(other) / median(own)
        }
    }
}
