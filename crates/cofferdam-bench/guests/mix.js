// Calls, closures, objects, sorting and strings.
(function () {
    function fib(n) { return n < 2 ? n : fib(n - 1) + fib(n - 2); }
    var seed = 1, syllables = "ka lo mi ne su tra vo zen".split(" "), counts = {};
    function syllable() { return syllables[(seed = seed * 16807 % 2147483647) % 8]; }
    for (var index = 0; index < 3000; index++) {
        var word = syllable() + syllable() + syllable();
        counts[word] = (counts[word] || 0) + 1;
    }
    var ranking = Object.keys(counts).sort(function (a, b) { return counts[b] - counts[a] || (a < b ? -1 : 1); });
    return JSON.stringify([fib(18), ranking.slice(0, 10)]);
})()
