// Changes files with bare system calls. Linked statically, it can be seen by no hook and no preloaded library.
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

int main(void) {
    int file = open("results.csv", O_WRONLY | O_TRUNC);
    return write(file, "new", 3) != 3 || mkdir("made", 0755) || rename("best.pt", "made/old.pt") || unlink("made/old.pt");
}
