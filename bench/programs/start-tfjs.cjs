// The same program in TF.js, whose builds for Node are CommonJS.
const tf = module.require('@tensorflow/tfjs-core');
module.require('@tensorflow/tfjs-backend-wasm');

tf.enableProdMode();
tf.setBackend('wasm').then(() => console.log(String(tf.add(tf.tensor([1, 2]), tf.tensor([3, 4])).dataSync())));
