// A BOINC application. It appends running sums to `out`, ten a second, from the number in `in`.
// Usage: boinc_sum STEPS GATE. While the file GATE exists, it goes no further than half way.
#include <boinc/boinc_api.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <string>

static std::string resolved(const char* name) {
    std::string path;
    boinc_resolve_filename_s(name, path);
    return path;
}

int main(int argc, char** argv) {
    if (boinc_init() != 0 || argc != 3) return 2;
    long steps = std::atol(argv[1]), step = 0, sum = 0, written = 0;
    if (!(std::ifstream("state") >> step >> sum >> written) && !(std::ifstream(resolved("in")) >> sum)) {
        boinc_finish(3);
    }
    std::fprintf(stderr, "starting at step %ld\n", step);
    std::FILE* out = std::fopen(resolved("out").c_str(), "a");
    if (!out || ftruncate(fileno(out), written) != 0) boinc_finish(4);

    while (step < steps) {
        if (2 * step < steps || access(argv[2], F_OK) != 0) {
            sum += ++step;
            written += std::fprintf(out, "%ld\n", sum);
            std::fflush(out);
        }
        boinc_fraction_done(double(step) / steps);
        if (boinc_time_to_checkpoint()) {
            // As in many real applications, the file is torn while it is written.
            std::ofstream state("state");
            state << step << ' ' << std::flush;
            usleep(300000);
            state << sum << ' ' << written << std::endl;
            boinc_checkpoint_completed();
        }
        usleep(100000);
    }
    std::fclose(out);
    boinc_finish(0);
}
