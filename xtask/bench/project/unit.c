/* One unit of the benchmark's C build: ordinary headers, and a little code to optimise. */
#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

struct word {
    char text[32];
    unsigned count;
};

static int by_count(const void *left, const void *right)
{
    const struct word *a = left, *b = right;
    return a->count == b->count ? strcmp(a->text, b->text) : a->count < b->count ? 1 : -1;
}

static void add(struct word *words, size_t slots, const char *text)
{
    size_t slot = 5381;
    for (const char *at = text; *at; at++)
        slot = slot * 33 + (unsigned char)*at;
    for (size_t tries = 0; tries < slots; tries++) {
        struct word *word = &words[(slot + tries) % slots];
        if (!word->count || !strcmp(word->text, text)) {
            strcpy(word->text, text);
            word->count++;
            return;
        }
    }
}

int count_words(FILE *input, size_t slots)
{
    struct word *words = calloc(slots, sizeof *words);
    char text[sizeof words->text];
    size_t length = 0;
    if (!words)
        return -errno;
    for (int byte = 0; byte != EOF;) {
        byte = fgetc(input);
        if (isalpha(byte) && length + 1 < sizeof text) {
            text[length++] = (char)tolower(byte);
        } else if (length) {
            text[length] = 0;
            add(words, slots, text);
            length = 0;
        }
    }
    qsort(words, slots, sizeof *words, by_count);
    for (size_t n = 0; n < slots && words[n].count; n++)
        printf("%6u %s\n", words[n].count, words[n].text);
    free(words);
    return 0;
}
