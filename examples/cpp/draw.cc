// draw MODEL LORA PROMPT: one picture with the LoRA, and one without.

#include <flyweight/io/png.h>
#include <flyweight/pipeline/flux_pipeline.h>

#include <iostream>

int main(int argc, char** argv) try {
  if (argc != 4) throw std::invalid_argument("usage: draw MODEL LORA PROMPT");
  flyweight::FluxPipeline pipeline({.model = argv[1]}, {.quantize = flyweight::Format::kInt8});
  const flyweight::PictureRequest request{.prompt = argv[3], .seed = 1};

  std::cout << pipeline.adapters().add("style", flyweight::read_adapter(argv[2]), 0.8).text()
            << '\n';
  flyweight::write_png("styled.png", pipeline.generate(request));

  pipeline.adapters().remove("style");
  flyweight::write_png("plain.png", pipeline.generate(request));
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
