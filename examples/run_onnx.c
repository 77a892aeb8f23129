/* Runs a model in ONNX Runtime, with its recurrent nodes on unpad, and prints its first output.
 *
 *     run_onnx LIBRARY MODEL.onnx TIME BATCH FEATURES
 *
 * The model's one input is a float tensor of that shape, which is filled with ones. Paths are char strings, as on
 * Linux and macOS; on Windows the runtime takes wide ones.
 */

#include <onnxruntime_c_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const OrtApi *ort;

static void check(OrtStatus *status) {
    if (status) {
        fprintf(stderr, "%s\n", ort->GetErrorMessage(status));
        exit(1);
    }
}

/* All that a program adds in order to use unpad. */
static void add_unpad(OrtEnv *env, OrtSessionOptions *options, const char *library) {
    const OrtEpDevice *const *devices;
    size_t count;
    check(ort->RegisterExecutionProviderLibrary(env, "unpad", library));
    check(ort->GetEpDevices(env, &devices, &count));
    for (size_t i = 0; i < count; i++)
        if (strcmp(ort->EpDevice_EpName(devices[i]), "UnpadExecutionProvider") == 0)
            check(ort->SessionOptionsAppendExecutionProvider_V2(options, env, &devices[i], 1, NULL, NULL, 0));
}

static float *elements(OrtValue *tensor, size_t *count) {
    void *data;
    check(ort->GetTensorSizeInBytes(tensor, count));
    check(ort->GetTensorMutableData(tensor, &data));
    *count /= sizeof(float);
    return data;
}

static void run(OrtSession *session, const int64_t shape[3]) {
    OrtAllocator *allocator;
    OrtValue *input, *output = NULL;
    char *input_name, *output_name;
    size_t count;
    check(ort->GetAllocatorWithDefaultOptions(&allocator));
    check(ort->SessionGetInputName(session, 0, allocator, &input_name));
    check(ort->SessionGetOutputName(session, 0, allocator, &output_name));
    check(ort->CreateTensorAsOrtValue(allocator, shape, 3, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, &input));

    float *values = elements(input, &count);
    for (size_t i = 0; i < count; i++) values[i] = 1;
    check(ort->Run(session, NULL, (const char *const *)&input_name, (const OrtValue *const *)&input, 1,
                   (const char *const *)&output_name, 1, &output));
    values = elements(output, &count);
    for (size_t i = 0; i < count; i++) printf("%.9g\n", values[i]);

    ort->ReleaseValue(output);
    ort->ReleaseValue(input);
    check(ort->AllocatorFree(allocator, output_name));
    check(ort->AllocatorFree(allocator, input_name));
}

int main(int argc, char **argv) {
    if (argc != 6) {
        fprintf(stderr, "usage: %s LIBRARY MODEL.onnx TIME BATCH FEATURES\n", argv[0]);
        return 2;
    }
    ort = OrtGetApiBase()->GetApi(23);
    if (!ort) return 1; /* The runtime has said that it is too old. */

    OrtEnv *env;
    OrtSessionOptions *options;
    OrtSession *session;
    check(ort->CreateEnv(ORT_LOGGING_LEVEL_WARNING, "run_onnx", &env));
    check(ort->DisableTelemetryEvents(env));
    check(ort->CreateSessionOptions(&options));
    add_unpad(env, options, argv[1]);
    check(ort->CreateSession(env, argv[2], options, &session));

    run(session, (int64_t[]){atoll(argv[3]), atoll(argv[4]), atoll(argv[5])});

    /* Sessions and options go before the library that they use. */
    ort->ReleaseSession(session);
    ort->ReleaseSessionOptions(options);
    check(ort->UnregisterExecutionProviderLibrary(env, "unpad"));
    ort->ReleaseEnv(env);
    return 0;
}
